"""`ltune ui`: pages over a folder of runs. The server never imports torch; other processes do that work."""
