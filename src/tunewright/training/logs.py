from tunewright.training.run_folder import add_results

__all__ = ["add_results"]
