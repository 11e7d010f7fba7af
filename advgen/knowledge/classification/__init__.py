"""Placing an attack in the taxonomy: `advgen classify`."""
