"""The training algorithms, one to a file. `OBJECTIVES` in the settings names them."""
