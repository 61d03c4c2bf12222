from clickcross.train.layers import Pace
from clickcross.train.models import mlp


class Model(mlp.Model):
    """Wide & Deep (Cheng et al. 2016): logit = linear part + MLP(x0), trained jointly."""

    linear_features = True
    pace = Pace()
