"""One file for each kind of training loop. A host tells a `Run` when things happen."""
