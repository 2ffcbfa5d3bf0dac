"""The live shunts: their lives, and what each rests on."""
