"""The routes, by the page that they belong to."""
