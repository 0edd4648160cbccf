"""`cbir batch --match`, and the distributed matching that `duplicates --edited` shares."""
