"""Its presence says that apex was built with its norms. Their stand-ins are in apex/normalization."""
