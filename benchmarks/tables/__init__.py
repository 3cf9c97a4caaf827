"""The default recipe on public tables, against boosted trees and RealMLP."""
