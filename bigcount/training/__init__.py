"""Train the two GANs of Han et al.

``counter`` trains the counting GAN on the simulator, or on pairs from ``synthesise``. ``spcyclegan`` learns to paint
such pairs as a real volume looks, and ``adapt`` chains the three.
"""
