"""Rematerialisation: a tensor is made again in backward, in place of being saved."""
