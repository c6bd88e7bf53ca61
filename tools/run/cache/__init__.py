"""What is kept between runs, so that nothing is captured or searched twice."""
