"""What every part of the lab uses: errors, parameters, timing, result files and ranks."""
