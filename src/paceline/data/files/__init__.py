"""Find data files, and read them as streams of rows."""
