"""`mode: selective`: hold the results of the ops that `keep` names, and run the others again in backward."""
