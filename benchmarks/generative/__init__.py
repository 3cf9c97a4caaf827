"""RBMs as generative models of digits, tables, genomes, proteins and ratings."""
