//! oslo.messaging over AMQP.
