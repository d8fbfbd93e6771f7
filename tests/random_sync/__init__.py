"""Seeded random steps on both sides of a sync at once, with checks that know nothing of the engine."""
