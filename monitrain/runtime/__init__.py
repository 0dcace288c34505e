"""Runs steps and drives hooks: the same code in a stock session, in ours and in the Trainer."""
