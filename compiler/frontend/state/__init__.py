"""Turns what a model changes from call to call into state of the program, or refuses it by name.

A trace sees only tensor operators, so `carrying` watches the Python objects around it with a
`snapshot`. If any changed, `rehearsal` calls the model twice without values to learn what later
calls depend on, and the model is traced again with those tensors written back.
"""
