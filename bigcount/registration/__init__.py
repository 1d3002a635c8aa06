"""Rebuild a volume from serial sections, by Feuerstein et al.'s simultaneous deformable registration.

``register`` runs the steps in this order:

    sections, ordering    open the images, and put them in cutting order
    affine.pairwise       match each section with its neighbours and its reference
    affine.stack          place all sections in one frame, without drift
    deformable.solve      minimise the paper's energy on a ``grid``: by labels in ``mrf``, then by ``gauss_newton``
    warp                  write the volume through the ``transforms``, which also map ``points``
    report                write the table, the summary and the page

``affine`` and ``deformable`` work on ``images`` in torch, as ``tasks`` that resume. Nothing else needs torch.
"""
