"""What is measured. These modules import a library only once a worker asks for it."""
