"""Write a diagnosis or a plan as an HTML report or a Perfetto trace."""
