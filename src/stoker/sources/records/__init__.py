"""Files and pipes of records. A source gives encoded records; parsing them is a step, which workers do."""
