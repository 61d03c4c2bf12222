from clickcross.train.models import lr


class Model(lr.Model):
    """Degree-2 polynomial (Chang et al. 2010): logit = linear part + sum over i<j of w[hash(value_i, value_j)].

    The pairs' weights are a table of the network, like the linear part's.
    """

    linear_pairs = True
