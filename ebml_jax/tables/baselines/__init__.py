"""What a user would fit without meta-learning, so that a report can say whether it helped."""
