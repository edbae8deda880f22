"""What every operation shares: arrays, windows, borders, memory, threads and replays."""
