gradient: true
noise: true
curvature: true
every: null  # steps between measurements; null: use count and spacing
count: 10  # measurements after the one at step 0
spacing: even  # or early: closer together at the start, where most changes
examples: null  # for gradient and noise; null: the whole training set, which makes them exact
curvature_count: null  # measurements of curvature after the first; null: at every measured step
curvature_examples: null  # null: 256, or 64 sequences of tokens; down to a quarter of that for a large model
gap: 0.05  # stop when the sum of L is this close to its lower bound,
budget: 2000  # or after about this many Hessian-vector products; a large model's count several times
warm: false  # start each search for L from the last one's answer
test: all  # or ends: when the held-out metrics are measured
save: ends  # ends, all or none: the steps whose per-coordinate vectors are kept
sharpness: false  # the Hessian's largest eigenvalue alone, for a run with curvature=false
preconditioned: false  # the same under the optimizer's preconditioner
layer_sharpness: false  # the same of each layer
frequency_groups: null  # log the loss of this many groups of classes or tokens, from frequent to rare
each_step: false  # with batch_size=full, also keep the loss and the gradient's norms of every step
