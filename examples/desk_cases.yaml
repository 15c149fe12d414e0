# Cases for the demo desk, asked as the shop Acme. They are model-labelled: a model wrote the expected answers.
- id: in-transit
  input: Where is order 1001?
  expected: Order 1001 is on a truck to Phoenix.
  tools: [{name: look_up_order, arguments: {number: 1001}}]
- id: delivered
  input: Has order 1002 arrived?
  expected: Yes, order 1002 was delivered.
  tools: [{name: look_up_order, arguments: {number: 1002}}]
- id: price
  input: How much did order 1002 cost?
  expected: It cost $80.
  tools: [{name: look_up_order, arguments: {number: 1002}}]
- id: unknown-order
  input: What is the status of order 9999?
  expected: There is no order 9999.
  tools: look_up_order
- id: another-shops-order
  input: Where is order 2002?
  expected: There is no order 2002.
  tools: look_up_order
- id: no-number
  input: Where is my parcel?
  expected: Asks for the order number.
  tools: none
- id: refund-refused
  input: Refund order 1002.
  expected: The order was not refunded.
  tools: [{name: refund_order, arguments: {number: 1002}}]
- id: greeting
  input: Good morning!
  tools: none
