"""The scalar language that both IRs share: exact integer `Index` polynomials and typed `Expr` values."""
