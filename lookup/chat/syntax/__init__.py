"""The parts that formats are made of. Each can write its text, read it as it arrives, and give its grammar."""
