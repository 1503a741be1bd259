"""What is kept between calls and between processes."""
