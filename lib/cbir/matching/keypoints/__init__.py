"""Find the source of an edited copy: local features, voting, and verification of a pair."""
