"""Every edit to a program. `stages` lists them in order, and `runner` runs them."""
