"""The routes under `/api`, with a module for each subject."""
