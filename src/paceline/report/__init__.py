"""The page that shows a diagnosis or a plan."""
