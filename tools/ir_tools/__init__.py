"""Reading, showing and transforming IR files, for `npucc ir`, `npucc opt` and MODEL."""
