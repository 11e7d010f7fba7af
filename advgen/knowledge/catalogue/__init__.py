"""The published attacks: their entries, finding one by name, and citing them."""
