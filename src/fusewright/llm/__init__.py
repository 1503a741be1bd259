"""Text generation for `transformers` models. This folder has no public names: users reach it through `fusewright.jit`.

What the user holds        `door` recognises a model that can generate, and `methods` gives it its new methods
The two loops              `generate` for a padded batch, and `batching` for `generate_batch`
Choosing and stopping      `sampling` on the device, `stepwise` with a user's processors, and `transcript`
One model's programs       `engine`, which takes a `view` of the model and makes a `survey` of it; `programs`, `routine`
One call's memory          `workspace` holds the pages, and `schedule` says how large steps and caches are
One step                   `step` calls the model's `forward`, `attention` answers from inside it, `slots` keeps states

Only `door` may be imported without `transformers`.
"""
