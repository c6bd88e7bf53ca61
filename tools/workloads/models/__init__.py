"""The models that MODEL can name. `catalogue` is free of torch; `resolve` builds them."""
