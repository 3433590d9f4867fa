"""Running the user's Python so that each read, write and call is seen."""
