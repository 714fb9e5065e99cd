"""Changes to what the model takes and gives, as a script asks for them."""
