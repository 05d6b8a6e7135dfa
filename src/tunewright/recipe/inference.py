from tunewright.recipe.sections.inference import *  # noqa: F403
