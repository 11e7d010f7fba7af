"""What a perturbation must respect: distances, a camera and attack detectors."""
