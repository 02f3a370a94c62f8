"""What patterns need to read and edit the fx graph of a layer."""
