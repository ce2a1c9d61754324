"""What every other package may import: errors, protocols, storage, random generators and the state codec."""
