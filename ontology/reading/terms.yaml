# Word lists that the other files refer to as <name>.
#
# A phrase is a regular expression that must match whole words of one normalised sentence: lower
# case, spaces for hyphens and slashes, no LaTeX, norms spelt l0, l1, l2, linf and lp, and
# "untargeted" for all its spellings. Two dots between spaces stand for up to three words, three
# dots for up to eight. Do not nest unbounded repeats: reading has to stay linear in the text.

attack: ['attacks?', 'attacking']
perturbation: ['perturbations?', 'noises?', 'distortions?']
example:
  - examples?|samples?|images?|inputs?|instances?|videos?|faces?|objects?|patterns?|textures?
  - <perturbation>|patch(?:es)?|stickers?|camouflages?
adversarial-example: ['adversarial (?:\w+ )?<example>', 'aes?', 'uaps?']
method: ['methods?|approach(?:es)?|algorithms?|techniques?|frameworks?|strateg(?:y|ies)|schemes?']
setting: ['settings?|scenarios?|setups?|threat models?|conditions?|cases?|manner|modes?|access']
model: ['models?|networks?|classifiers?|detectors?|systems?|dnns?|cnns?|architectures?']
object:
  - objects?|persons?|people|pedestrians?|vehicles?|cars?|signs?|obstacles?|humans?|wearers?
  - bounding box(?:es)?|detections?|lanes?
propose:
  - propos\w+|present\w*|introduc\w+|develop\w*|design\w*|devis\w+|formulat\w+|describ\w+|deriv\w+
craft:
  - generat(?:e[sd]?|ing)|craft\w*|creat(?:e[sd]?|ing)|construct\w*|produc(?:e[sd]?|ing)
  - synthesi[sz]\w+|find(?:s|ing)?|comput(?:e[sd]?|ing)|learn(?:s|ing)?|optimi[sz](?:e[sd]?|ing)
fool: ['fool\w*|deceiv\w+|mislead\w*|misled|cheat\w*|trick(?:s|ed|ing)?|evad\w+|dupe\w*']
improve:
  - improv\w+|enhanc\w+|boost\w*|increas\w+|promot\w+|strengthen\w*|maximi[sz]\w+|facilitat\w+
reduce: ['reduc\w+|lower\w*|decreas\w+|minimi[sz]\w+|sav(?:e|es|ing)|cut(?:s|ting)?']
earlier:
  - existing|previous|prior|earlier|conventional|traditional|past|mainstream|classical
work: ['<method>|<attack>|works?|stud(?:y|ies)|research|literature|efforts|papers|art|ones']
surrogate: ['(?:surrogate|substitute|source|proxy|reference|local|shadow) (?:\w+ )?<model>']
defence: ['defen[cs]es?']
# The rest of a clause: up to punctuation, or a word that starts a new claim.
clause:
  - \b(?:(?! (?:we|our|but|while|whereas|yet|by|when|and (?:is|are|can|also|only|thus|then|achiev\w+|requir\w+|uses?|works?|show\w*))\b)(?:[^,;:.()]|\.\d)){0,160}
# The things that a method is compared with, up to where the sentence returns to the method.
rivals:
  - \b(?:(?! (?:we|our|but|while|whereas|by|when|in|on|for|under|across|with|at|against|and (?:is|can|also|\w+s (?:an?|the|\w+er)))\b)(?:[^,;:.()]|\.\d)){0,160}
