"""What every family shares: device facts, backend choice, operator registration and launching. Private."""
