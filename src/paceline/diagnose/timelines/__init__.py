"""What-if analysis of stragglers: what a run would gain if its ranks were balanced."""
