name: 20newsgroups
split: by_date
strip: []
default_hierarchy:  # Tushar's Table 1, which differs from the usual six groups
  topic:
    computers: [comp.graphics, comp.os.ms-windows.misc, comp.sys.ibm.pc.hardware, comp.sys.mac.hardware, comp.windows.x]
    recreation: [rec.autos, rec.motorcycles, rec.sport.baseball, rec.sport.hockey]
    science: [sci.crypt, sci.electronics, sci.med, sci.space]
    talk: [talk.politics.guns, talk.politics.mideast, talk.politics.misc, talk.religion.misc]
    other: [alt.atheism, misc.forsale, soc.religion.christian]
