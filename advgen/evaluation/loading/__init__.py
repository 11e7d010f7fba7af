"""Reading models and data in the forms that people have them."""
