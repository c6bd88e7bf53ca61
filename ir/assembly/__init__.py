"""The text form of a binary. Instructions are read and written by the fields of the ISA table."""
