"""Pictures, and how a model's processor turns them into tokens and pixels. Both `data` and `model` use them."""
