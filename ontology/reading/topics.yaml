# Is the text an evasion attack on images? terms.yaml explains the notation.

# Looked for in the whole abstract, background included.
field:
  - (?<!generative )(?<!non )adversarial(?:ly)?(?! (?:loss|networks?|learning framework))|<fool>|misclassif\w+|perturb\w+|evasion
  - (?:white|black) box .. <attack>|(?:patch|physical|transfer|query) (?:\w+ )?<attack>

# A text is about other inputs if it has more words of the second list than of the first.
images:
  - images?|imagenet|cifar\w*|mnist|pixels?|vision|visual|videos?|cameras?|photos?|faces?|facial
  - object detect\w+|segmentation|patch(?:es)?|textures?|colou?rs?|yolo\w*|signs?|coco|camouflages?
  - logos?|multi ?modal|mllms?|l?vlms?|clip|human eyes?
other-inputs:
  - texts?|textual|nlp|natural language|(?:large )?language models?|llms?|words?|sentences?|prompts?
  - audio|speech|speakers?|voice|acoustic|eeg|ecg|time series|tabular|skelet\w+
  - passwords?|trajectory prediction|physical layer|bandits?|machine translation|forecasting|radar|sound
  - (?:multi|cooperative) agents?|dynamical systems?|source code|ranking models?|categorical|mimo|radio|signal (?:classif|detect)\w+
  - malware|intrusion|phishing|spam|network traffic|iot|wireless|protocols?|cyber\w*
  - graphs?|gnns?|node (?:features?|classification)|recommend\w+ (?:systems?|models?)|recommenders?|quantum|smart grids?
  - point clouds?|lidar|scannet|mesh(?:es)?|reinforcement learning|rewards?|mujoco|planners?|controllers?|rigid body
  - code (?:models?|examples)|gps|closed loop systems?|binar(?:y (?:code|similarity|files?)|ies)|executables?|business process\w*|stock|transactions?
  - adversarial (?:prompts?|suffix\w*)|jailbreak\w*|nsfw

# A model of several modalities is still attacked through its images if the authors say so.
perturbed-images:
  - adversarial (?:images?|patch(?:es)?)|(?:image|visual|pixel) (?:and \w+ )?(?:perturbations?|attacks?)|perturb\w* (?:the |an |both )?(?:input )?images?
  - adversarial texts? and images?|image and text (?:\w+ )?attacks|imagenet\w*|cifar\w*|mnist
  - (?:regions?|pixels?) (?:of|in) (?:the|an) image|pixel wise|perturb pixels|scene text|image to text
  - (?:optimi[sz]\w+|craft\w*) (?:an? )?(?:\w+ )?images?|resnets?|vision transformers?|face privacy|image text|multimodal adversarial examples
# The same for the other side.
perturbed-others:
  - adversarial (?:time series|texts?(?! and image)|audio|speech|graphs?|point clouds?|prompts?|strings?|malware)

# Attacks named like this are the opponent, not the contribution, and give no vote for an attack.
opposed:
  - (?:against|robust(?:ness)? to|resilien\w+ to|facing|under|defend\w*|resist\w*|withstand\w*|counter(?:s|ing)?|hinder\w*|mitigat\w+|alleviat\w+|detect(?:s|ing)?|by) (?:(?!we |our )[^ ;,]+ ){0,5}?(?:attacks|adversarial (?:examples|samples|perturbations|patches))

# Each statement about the authors' own work votes for the topics whose phrases it holds.
attack:
  - <propose> (?:(?!detect|defen|against|robust)\S+ ){0,8}<attack>(?! (?:detect\w+|trees?|benchmark|agnostic))(?<!against adversarial attacks)(?<!to adversarial attacks)
  - (?:our|proposed|this|new|novel|resulting) (?:(?!against|to |of )\S+ ){0,4}<attack>(?! detect\w+)
  - <craft> (?:(?!detect|defen|against|robust(?:ness| to))\S+ ){0,8}(?:<adversarial-example>|<perturbation>|patch(?:es)?|camouflages?|attacks?)
  - (?:<adversarial-example>|perturbation|patch|camouflage) (?:generation|generators?|optimi[sz]ation)
  - <propose> .. (?:<adversarial-example>|perturbations?|patch(?:es)?)
  - <fool>|bypass\w*|(?:strong(?:er)?|powerful|effective|efficient) .. attack|(?:reduc|degrad)\w+ (?:the )?(?:robust )?accuracy|break(?:s|ing)? .. <defence>|circumvent\w*|hijack\w*|imperson\w+
  - (?:to|we|can|successfully|for|of|when|by|in) (?:attack|attacking)|attacks? (?:against|on)
  - success rates?|attack (?:performance|strength|efficacy|effectiveness|efficiency|capabilit\w+)
  - (?:adversarial|attack|<improve>(?:\sthe)?) transferability|transferable
  - query (?:efficien\w+|complexity|budgets?)|(?:fewer|number of) queries
  - no box|<surrogate>
  - (?:is|are) (?:\w+ )?(?:vulnerable|susceptible) to
  - (?:launch\w*|mount\w*|enabl\w+|applied) (?:(?!detect|defen|against|robust)\S+ ){0,6}<attack>|transfers? (?:\w+ )?(?:across|to (?:other|unseen))
  - (?:caus|forc|induc)\w+ ... (?:misbehave|misclassif\w+)|perturbation performance|<propose> ... attacker

# Authors who say outright that their contribution is an attack get these votes on top.
claim:
  - (?:we|paper|work|study) (?:\w+ )?<propose> (?:(?!detect|defen|against|robust|for |to |of (?!pgd)|by |using |from |based on )\S+ ){0,10}attacks?(?! (?:detect\w+|trees?|benchmark|agnostic|based|transferability|tolerant))
  - (?:our|proposed) (?:(?!against|to |of |and )\S+ ){0,2}attack(?! detect\w+)|is an? (?:\w+ ){0,4}attack(?! detect\w+)|new attacks

# With no votes at all, it is enough if a quarter of the authors' own statements mention one of these.
mention: ['<attack>|<adversarial-example>|<perturbation>']

# The rivals win if the votes of the best, times its weight, and a share of the others' exceed the
# votes for an attack. With `background`, a phrase that recurs in the abstract is a vote too: the
# kind of attack is often named only before the first "we".
rivals:
  - reason: It presents a defence
    weight: 3
    says:
      - (?:(?:we|paper|work) (?:\w+ )?<propose> (?:\S+, )?an?|our|proposed) (?:(?!attack |against|of |to |on |for |that |break|evad|bypass|possible|potential)\S+ ){0,5}(?:defen[cs]e(?! aware)|defensive|countermeasure|purif\w+)
      - attack agnostic defen[cs]e|patch (?:locali[sz]ation and )?removal
  - reason: It presents a defence
    weight: 1.5
    says:
      - (?:<propose>|our|proposed|novel|new) (?:(?!attack|against|of |to |break|evad|bypass|possible|potential|more )\S+ ){0,5}(?:<defence>|defensive|countermeasure|purif\w+)
      - (?:<defence>|defensive) (?:<method>|mechanism|performance) (?:that|which|named|called)|trade offs? between .. (?:accuracy|robustness)
      - (?:during|through|via|in|with our) adversarial training|(?:restor|recover|rectif)\w+ .. (?:accuracy|correct \w+|predictions?)
      - (?:to|for|in|of|at|can|and|that) (?:\w+ly )?(?<!difficult to )(?<!hard to )(?<!harder to )(?<!fail to )(?<!fails to )(?<!unable to )(?:defend\w*|protect\w*|fortify|secure|harden|purify)
      - <improve> (?:(?!attack|of )\S+ ){0,4}(?:robustness|resilience)(?! of (?:the |our )?(?:<adversarial-example>|attack|patch))
      - (?:robust|robustness|resilient|resilience|resistant) (?:\w+ )?(?:against|to) .. (?:<attack>|<adversarial-example>)
      - against .. (?:adversarial|adaptive|unseen|white box|such|these) attacks
      - certif(?:y|ies|iabl[ey]|ication|icates?)|certified (?:robustness|accuracy|training)
      - provabl[ey] (?:\w+ )?robust\w*|randomized smoothing|formal(?:ly)? verif\w+|verify\w* the robustness
      - (?:novel|new|our|proposed) (?:\w+ )?adversarial training|(?:clean|benign|adversarial) accuracy
      - (?:mitigat\w+|resist\w*|withstand\w*|hinder\w*|thwart\w*|neutrali[sz]\w+|counter(?:s|ing)?|(?:reduc|alleviat|diminish)\w+ the (?:effects?|impact) of) (?:[^ ;,]+ ){0,4}(?:attacks|<adversarial-example>)
      - (?:remov\w+|eliminat\w+|suppress\w*|denois\w+) (?:the )?adversarial (?:<perturbation>|patch(?:es)?)
      - (?:achiev\w+|superior|better|higher) .. adversarial robustness|adversarially robust
      - denois\w+ auto ?encoders?|denoise auto ?encoders?|adversarial purification|(?:difficult|hard|harder) to (?:defeat|attack|fool)
      - (?:counteract\w*|combat\w*|recover\w* from|defeat\w* the effects? of|immun\w+ (?:to|against)) .. (?:attacks|<adversarial-example>)
      - (?:is|are|remains?|becomes?) (?:\w+ ){0,2}(?:robust|resilient|resistant) (?:to|against) ... (?:attacks|evasion|perturbations)
      - classification with rejection|(?:maintain|retain|preserv)\w+ ... (?:under|over|against|despite) .. (?:adversarial )?attacks
      - regain\w*|robust (?:\w+ )?(?:classifiers?|filters?|architectures?)|attack (?:agnostic|tolerant)
  # Attack papers speak of robustness too, so it only decides when little else is said.
  - reason: It is about robustness and presents no attack
    weight: 0.4
    says:
      - robustness|robust (?:accurac\w+|<model>|training|overfitting|generali[sz]ation)
      - adversarial(?:ly)? train\w+|resilience|(?:standard|natural) accuracy
  - reason: It detects attacks
    weight: 1.5
    says:
      - (?:detect(?:s|ing)?|detection of|distinguish\w*|identify(?:ing)?|reject\w*) (?:(?!by |with |and )\S+ ){0,3}(?:<adversarial-example>|attacks)
      - (?:<propose>|our|proposed) (?:(?!against|attack|on |of |to |object|for )\S+ ){0,5}(?:detection (?:<method>|system|methodology)|detector)
      - (?:attack|adversarial example|adversarial patch|adversarial) detect(?:ion|ors?)|forensics? (?:purposes|analysis)|detection (?:rates?|aucs?)
      - (?:discern\w*|discriminat\w+|separat\w+|differentiat\w+|tell) .. (?:from|and) .. <adversarial-example>
      - locali[sz]\w+ (?:the )?adversarial patch\w*|patch locali[sz]\w+|(?:anomaly|outlier) detection|(?:au)?roc|false (?:alarm|positive) rates?
  - reason: It is a survey, benchmark or tool
    weight: 2.5
    says:
      - surveys?|(?:we|this paper|this article) (?:\w+ )?reviews?|(?:comprehensive|systematic|literature) (?:review|overview)
      - (?:<propose>|establish\w*|build\w*) (?:an?|the first) .. (?:benchmark|database|toolbox|library|toolkit|taxonomy)
      - evaluation framework|fair comparison|systemati[sz]ation of knowledge
      - evaluation (?:guidelines|practices|protocols?)|large scale evaluation|should be evaluated
      - visuali[sz]ation (?:system|tool)|visual analytics
      - our benchmark|(?:<propose>) ... (?:benchmark for|evaluation suite)|open (?:problems|challenges|questions)|(?:future )?research directions
      - (?:first|comprehensive|systematic) (?:evaluation|comparison) of .. attacks|good practices
      - (?:we|and|to) (?:\w+ )?(?:categori[sz]e|classify them|summari[sz]e)
      - (?:we|paper|work|article) (?:\w+ )?(?:compiles?|covers?|overviews?|summari[sz]es?|categori[sz]es|organi[sz]es?)|open issues|tutorial
  - reason: It attacks training or the model itself, not the input at test time
    weight: 3
    background: true
    says:
      - poison\w*|data forging|backdoor\w*|trojan\w*|train(?:ing)? time attacks?|byzantine|bit flip\w*
      - (?:modif|manipulat|alter)\w+ (?:to |of )?(?:the )?(?:(?:model |network |dnn )?weights|(?:network|dnn|model) parameters)|fault injection|model manipulation
  - reason: It is about privacy or model theft
    weight: 3
    background: true
    says:
      - (?:membership|attribute|property) inference|inference attacks?|(?:model|gradient) inversion|mi attacks?
      - model (?:extraction|stealing)|stealing attacks?|differential(?:ly)? priva\w+|gradient leakage|federated
      - unlearning|fingerprint(?:ing|s)? (?:schemes?|approach|technique)|model theft|ownership verification
      - (?:infer\w*|reconstruct\w*|leak\w*) ... private (?:data|features|labels|images)|split learning|reconstruct\w* (?:the )?original images from
  - reason: It is about presentation attacks, not adversarial examples
    weight: 3
    says: ['(?:presentation|morphing|replay) attacks?|anti spoofing']
  - reason: It analyses adversarial examples and presents no attack
    weight: 1
    says:
      - (?:explain\w*|understand\w*|interpret\w*|origin|explanation) .. (?:<adversarial-example>|<attack>|vulnerability)
      - (?:we|to) (?:\w+ )?(?:analy[sz]e|argue|observe|investigate|search|find) .. (?:relation|correlation|connection)\w*
      - (?:investigat|explor|stud|examin|analy[sz]|evaluat|assess)\w+ (?:the |how )?(?:impact|effects?|influence|behaviou?r|characteristics|properties) of
      - (?:investigation|evaluation|analysis|study|characteri[sz]ation|understanding) of .. (?:<adversarial-example>|attacks|robustness)
      - (?:provid|offer|giv|gain|suggest)\w+ .. (?:insights?|explanations?|understanding|proof)|underlying (?:mechanisms?|principles|causes?)
      - (?:empirical|large scale|systematic|similarity|comparative) (?:study|analysis)|we (?:\w+ )?(?:question|ask|hypothesi[sz]e|conjecture)
      - (?:implement|investigat|compar|evaluat|appl)\w+ (?:\w+ )?(?:popular|existing|well known|common|representative) .. attacks
      - (?:to|we) visuali[sz]e|(?:results|experiments|findings) (?:\w+ )?(?:suggest|reveal|indicate)|(?:implements|investigates|evaluates|examines|compares)
      - findings are|experiments revealed|shed\w* light
      - ineffective\w*|we (?:\w+ )?compare the
  - reason: It uses adversarial examples for something else than an attack
    weight: 1.5
    says:
      - (?:<propose>) ... (?:data )?augmentation (?:<method>)(?! ... transferab)|adversarial (?:data )?augmentation|training samples
      - <improve> (?:the )?(?:\w+ ){0,2}(?:generali[sz]ation|accuracy|performance) of .. (?:classifiers?|segmentation|ssl|<model>)
      - domain (?:generali[sz]ation|adaptation)|semi supervised|pseudo labels?|(?:attribution|interpretability|explanation) (?:<method>|results)
      - visually explain\w*|(?:quality|similarity) (?:assessment|measure) (?:between|called)|reverse engineering|pretext tasks?
      - (?:leverag|us|employ|utili[sz])\w+ adversarial (?:attacks?|examples) .. (?:for|as) (?:data augmentation|regulari\w+|training)
