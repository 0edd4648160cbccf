"""Re-ranking, relevance feedback, voting and precision, on arrays."""
