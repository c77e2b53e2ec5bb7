"""The functions that `comfy_kitchen.register` offers to that library, each with the rule for the calls it takes."""
